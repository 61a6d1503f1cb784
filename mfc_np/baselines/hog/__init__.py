"""The first generation: sliding windows on features that are not learned."""
