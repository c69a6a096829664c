"""What an image holds: its users, its packages and its MPI. Every command asks here."""
