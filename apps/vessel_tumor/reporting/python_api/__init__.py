"""What `import vessel_tumor` offers to other programs."""
