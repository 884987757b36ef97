"""This package reads CSV, TSV, xlsx and Parquet tables into arrays, and writes result tables in those formats."""

TEXT_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
TABLE_SUFFIXES = (*TEXT_SEPARATORS, ".xlsx", ".parquet")
