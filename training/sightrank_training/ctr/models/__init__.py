"""The CTR models. Each is tensors in and logits out, in three parts: ad, request and join.

Shapes: `A` ads, `B` requests, `N` candidates, `F` fields, `L` list length, `W` a table row's width,
`D` its vector's width, `H` hidden units.
"""
