"""From keys to a `Report`. A notebook and the command line take the same way through here."""
