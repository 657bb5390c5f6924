tools:
  - class_name: recipes.deepeyes.for_verl.ZoomTool
    config:
      type: native
