"""pvbatch pv-selftest.py FILE: a picture of a sphere, with a colour for each rank and their number beneath."""

import sys

from paraview import servermanager, simple

ranks = servermanager.vtkProcessModule.GetProcessModule().GetNumberOfLocalPartitions()
view = simple.CreateRenderView(ViewSize=[640, 480], OrientationAxesVisibility=0)
sphere = simple.ProcessIds(Input=simple.Sphere(ThetaResolution=64, PhiResolution=64))
shown = simple.Show(sphere, view)
simple.ColorBy(shown, ("POINTS", "PointProcessIds"))
simple.GetColorTransferFunction("PointProcessIds").RGBPoints = [0, 0, 0, 1, max(ranks - 1, 1), 1, 0, 0]
caption = f"rendered by {ranks} rank{'s' * (ranks > 1)}"
simple.Show(simple.Text(Text=caption), view, WindowLocation="Lower Center", FontSize=24)
simple.ResetCamera(view)
simple.SaveScreenshot(sys.argv[1], view)
print(caption)
