"""On-policy data: sample answers, score them, and make pairs of them."""
