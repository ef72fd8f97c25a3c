"""On a GPU that the shipped choices do not cover, the first start measures which candidates win there."""
