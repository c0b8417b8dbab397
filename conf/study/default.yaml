name: [spectrum, concentration, ridge]
