"""What ad servers report back, and the records that it is joined to."""
