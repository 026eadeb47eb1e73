"""Operations on runs that need only the store. A node and a client both use them."""
