"""The check against float32, which moves the products whose rounding does harm.

schedule         says when, in `fit` and in a custom loop
samples          checks the `sample` that `autocast` is given
product_check    makes one check, and puts its result into words
product_search   finds the products that are to blame
product_runs     runs the model with chosen products in float16
"""
