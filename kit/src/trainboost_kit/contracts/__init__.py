"""What one plugin may assume of another. Plugins never import or name each other."""
