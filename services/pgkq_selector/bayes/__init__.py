"""`bayes`: Bayesian quadrature of the policy gradient. docs/method.md has the maths."""
