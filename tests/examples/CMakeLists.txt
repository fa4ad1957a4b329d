allstep_pytest(test_examples.py DEVICES cpu gpu)
allstep_pytest(test_examples.py MARKER short DEVICES standin)
allstep_pytest(test_mask_rcnn.py DEVICES cpu)
allstep_pytest(test_webdataset.py DEVICES cpu)
