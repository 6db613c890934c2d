"""`ferrow.cached`: a data set behind the cache.

`wrapper` is what the user holds. Its rows come from `computed` (a map-style data set) or `streamed`
(an iterable one). Both name their cache through `pipeline`, which has
`walk` hash the code (`code`), the state (`parts`) and the `files`. `watch` notices later changes.
"""
