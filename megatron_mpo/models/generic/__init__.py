"""Any model that transformers has, as its own class and processor compute it. No code here names a family."""
