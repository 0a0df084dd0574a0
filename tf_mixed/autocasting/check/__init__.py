"""The check against float32, which moves the products whose rounding does harm.

schedule      says when: in Keras's methods, and in a custom loop
fingerprint   tells the schedule that the weights were replaced
samples       checks the `sample` that `autocast` is given
checker       makes one check, on the first subject that can be compared
subjects      what is compared: a step, a loss, or `call` alone
search        says what is a fault, and finds the products that are to blame
trial         runs a subject as a graph, with chosen products in float16
messages      puts the result into words
"""
