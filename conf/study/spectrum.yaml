# the centred kernel's eigenvalues under their law
name: spectrum
centring: exact # or hermite, hermite_no_mu, linear, or a list of them
