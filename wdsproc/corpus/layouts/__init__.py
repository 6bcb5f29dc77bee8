"""What `pack` reads: one module for each kind of source, each giving rows."""
