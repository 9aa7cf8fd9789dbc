"""What is measured, what it means, and the forms in which it leaves."""
