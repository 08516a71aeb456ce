"""Amounts in free text, such as the balance in an SMS: found in training, then read as ordinary amount fields."""
