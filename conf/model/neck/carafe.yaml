name: carafe
width: 256
