"""This package converts files and tables to arrays and labels."""
