"""Ops that run along each row: softmax, cumulative ops and ordering."""
