"""Rows from anywhere: arrays, data frames and files become named columns."""
