"""The evidence for the live correction: each ad's clicks, against those that a model expected."""
