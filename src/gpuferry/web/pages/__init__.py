"""A module for each part of the page, with its routes."""
