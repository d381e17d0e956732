"""The demo: drawn ads and simulated clicks, taken through the whole product."""
