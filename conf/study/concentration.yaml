name: concentration
