<!DOCTYPE qgis>
<qgis version="3.22" styleCategories="Symbology">
  <pipe>
    <rasterrenderer type="singlebandpseudocolor" band="1" opacity="0.85" alphaBand="-1">
      <rastershader>
        <colorrampshader colorRampType="DISCRETE" clip="0">
{% for label in style.labels %}
          {# An item holds what is at most its value, and a class ends just below its edge. #}
          <item value="{{ 'inf' if loop.last else '%.5f'|format(style.edges[loop.index0] - 0.00001) }}" color="{{ style.colours[loop.index0] }}" alpha="255" label="{{ label }}"/>
{% endfor %}
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
  </pipe>
</qgis>
