"""Reverse-mode differentiation, as more tensors of the same graph.

joints        puts both passes in one graph
stacking      keeps a product of many slices in one piece
reverse       walks back from the outputs, with a rule for each kind of operation
terms         a gradient on its way, whose scalar factors and masks wait for a cheaper place
products      the rule for products
narrowing     which gradients are rounded to 16 bits
indexing      the inverses of views, slices and gathers
scattering    those that add into a table
responses     how tensors answer a change of a row's value, which shows the shifts that cancel
normalising   exponentials divided by their sum, in the form that is cheap and exact to recompute
passes        cuts the result into a forward and a backward graph
"""
