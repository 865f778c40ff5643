"""Index notation: from a user's lambdas to stages (`ir/`), and their derivatives (`derive/`)."""
