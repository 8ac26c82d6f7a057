"""Measures, output files, the PDF and the team's dashboard."""
