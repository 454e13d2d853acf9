"""The vectorizer: loop nests of the loop IR as explicit vector code."""
