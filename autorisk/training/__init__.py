"""Optimization of the network: pretraining, fine-tuning and text adaptation, all on one trainer."""
