"""Finds which Python and which packages a project asks for, however it says so."""
