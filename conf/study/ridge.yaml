# training and test error by width, through the double-descent peak
name: ridge
