"""The HTML report that each training writes."""
