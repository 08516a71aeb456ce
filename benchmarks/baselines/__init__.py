"""The models that autorisk is compared with on the outcome datasets."""
