"""The engine that needs neither Spark nor Java: it reads a table in this process, on threads."""
