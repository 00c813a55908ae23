"""The operations that models call, and the back ends that provide them."""
