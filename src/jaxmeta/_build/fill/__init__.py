"""Arrays that hold one value throughout: resolve, cast, make, place."""
