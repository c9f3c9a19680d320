name: pola_cglu
width: 256
