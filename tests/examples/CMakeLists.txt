allstep_pytest(test_examples.py DEVICES cpu standin gpu)
