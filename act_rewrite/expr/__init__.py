"""Formulas as immutable expressions, which can be evaluated, printed and compared by algebra."""
