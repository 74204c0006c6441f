"""What `import gpuferry` offers. As `cli` does, it reads the user's words and calls `jobs`."""
