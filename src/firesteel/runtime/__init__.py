"""What a compiled call needs: guards, dispatch and loaded code. It imports no compiler stage."""
