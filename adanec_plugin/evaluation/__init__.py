"""Scoring models and output directories, and the tables and reports of the results."""
