"""The alternatives, each written as well as its documentation allows."""
