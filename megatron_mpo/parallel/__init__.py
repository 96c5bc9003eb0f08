"""Process groups, and collectives that each state their backward rule."""
