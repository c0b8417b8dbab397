# Any further key is an argument of the target.
_target_: ???
normalize: true
kinks: []
