"""Discriminants on the features k(x) = (k(x, x_1), ..., k(x, x_m)) of Nishida and Kurita.

Both solve S_B A = (S_W + alpha I) A L with A' (S_W + alpha I) A = I, and project by A' k(x). S_B
and S_W are the between-class and the within-class scatter.
"""
