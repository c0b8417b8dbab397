"""From keys to a `Report`. A notebook and the command line take the same way through here.

api          `nnrmt.run`, and its keywords
config       the composer of conf/ and experiments/
request      what a run is asked to do, and a job that writes its folder
fingerprint  what makes two jobs the same
cases        a config, checked, as setups
groups       the config groups as studies, a network and data
plugins      the user's own activation, model or data
presets      the keys `panels` and `figure`
execute      the run itself, and its notes
"""
