"""`meshtrace doctor`: try each thing that a pass depends on."""
